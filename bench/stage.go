package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	stock "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"

	"github.com/backstop/backstop/amqpx"
)

// patience is how long anything may go without progress.
const patience = 90 * time.Second

// stage sets the servers up for each trial, and checks what it left there.
type stage struct {
	endpoints
	conn     *amqp.Connection
	ch       *amqp.Channel
	cache    *redis.Client
	database *pgxpool.Pool
}

func openStage(ctx context.Context, servers endpoints) (_ *stage, err error) {
	s := &stage{endpoints: servers}
	if s.database, err = pgxpool.New(ctx, servers.Postgres); err != nil {
		return nil, err
	}
	if s.conn, err = amqp.Dial(servers.AMQP); err != nil {
		s.database.Close()
		return nil, err
	}
	s.cache = redis.NewClient(&redis.Options{Addr: servers.Redis, ReadTimeout: patience})
	if s.ch, err = s.conn.Channel(); err == nil {
		err = s.ch.Confirm(false)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *stage) close() {
	s.conn.Close()
	s.cache.Close()
	s.database.Close()
}

// prepare gives each trial new queues, so that none inherits another's log.
func (s *stage) prepare(ctx context.Context, w workload, total int) error {
	for _, queue := range []string{workQueue, eventQueue} {
		if _, err := s.ch.QueueDelete(queue, false, false, false); err != nil {
			return err
		}
	}
	b, err := amqpx.Dial(ctx, amqpx.Config{URL: s.AMQP, Topology: topology(), Logger: logger()})
	if err != nil {
		return err
	}
	_, err = flush(ctx, s.cache)
	if err = errors.Join(err, b.Close()); err == nil && w.rows {
		err = resetLedger(ctx, s.database)
	}
	if err != nil || w.publishes {
		return err
	}
	defer context.AfterFunc(ctx, func() { s.conn.Close() })()
	return publishWindow(s.ch, total, func(id string, body []byte) amqp.Publishing {
		p := persistent(id, body)
		p.Headers = amqp.Table{stock.DefaultMessageUUIDHeaderKey: id}
		return p
	}, func(int) {})
}

var errUnacknowledged = errors.New("messages were not acknowledged")

// verify runs after the trial's process has ended, and adds to its figures.
func (s *stage) verify(ctx context.Context, w workload, total int, into figures) error {
	switch left, err := s.depth(workQueue); {
	case err != nil:
		return err
	case w.consumes && left > 0:
		return fmt.Errorf("%d %w", left, errUnacknowledged)
	case !w.consumes && left != total:
		return fmt.Errorf("the queue has %d of %d messages", left, total)
	}
	if w.events {
		if events, err := s.depth(eventQueue); err != nil || events != total {
			return errors.Join(err, fmt.Errorf("there are %d events for %d messages", events, total))
		}
	}
	if w.marks {
		if marks, err := countMarks(ctx, s.cache, total); err != nil || marks != total {
			return errors.Join(err, fmt.Errorf("there are %d done marks for %d messages", marks, total))
		}
		freed, err := flush(ctx, s.cache)
		if err != nil {
			return err
		}
		into[markBytes] = freed / float64(total)
	}
	if w.rows {
		return verifyLedger(ctx, s.database, total)
	}
	return nil
}

// depth waits for the broker to drop the queue's consumers, which puts back
// whatever they had not acknowledged.
func (s *stage) depth(queue string) (int, error) {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		q, err := s.ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		if err != nil || q.Consumers == 0 {
			return q.Messages, err
		}
	}
	return 0, fmt.Errorf("%s still has consumers", queue)
}
