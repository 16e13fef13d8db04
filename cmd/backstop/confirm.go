package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/deadletter"
)

var errDeclined = exitError{errors.New("nothing was changed"), exitDeclined}

// ask waits for a yes from the terminal.
func (a *app) ask(ctx context.Context, question string) error {
	fmt.Fprintf(a.err, "%s [y/N] ", harmless(question))
	answer := make(chan string, 1)
	// A read cannot be cancelled, so after a signal it ends with the process.
	go func() {
		line, _ := bufio.NewReader(a.in).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case <-ctx.Done():
		fmt.Fprintln(a.err)
		return ctx.Err()
	case word := <-answer:
		if word != "y" && word != "yes" {
			return errDeclined
		}
		return nil
	}
}

// confirm shows the causes that a change would touch, and asks. It returns f
// limited to that many messages, so that later arrivals are left alone. The queue
// is free while the operator thinks.
func (a *app) confirm(ctx context.Context, q deadletter.Queue, f deadletter.Filter, verb, where string) (deadletter.Filter, error) {
	if !a.terminal.in {
		return f, usageError("there is no terminal to ask on: pass --yes to go ahead, or --dry-run to see what would happen")
	}
	looking, done := a.withProgress(q, "Reading")
	causes, report, err := looking.Group(ctx, f)
	done()
	if err != nil && (!q.Shared || !errors.Is(err, broker.ErrIncomplete)) {
		return f, err
	}
	if report.Matched == 0 {
		return f, nothingMatches(q, report)
	}
	if err := writeCauses(a.err, causes); err != nil {
		return f, err
	}
	f.Limit = report.Matched
	return f, a.ask(ctx, fmt.Sprintf("%s %d of the %s in %s%s?", verb, report.Matched, countMessages(report.Total), q.Name, where))
}

func nothingMatches(q deadletter.Queue, report deadletter.Report) error {
	return fmt.Errorf("%w among the %d in queue %q", deadletter.ErrNoMatch, report.Total, q.Name)
}
