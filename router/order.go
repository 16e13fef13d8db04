package router

import "sync"

// lines gives the messages of each key their turns, in the order that they joined.
type lines struct {
	mu   sync.Mutex
	last map[string]chan struct{}
}

func (l *lines) join(key string) (turn <-chan struct{}, leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	ahead := l.last[key]
	if ahead == nil {
		ahead = make(chan struct{})
		close(ahead)
	}
	if key == "" {
		return ahead, func() {}
	}
	mine := make(chan struct{})
	l.last[key] = mine
	return ahead, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		close(mine)
		if l.last[key] == mine {
			delete(l.last, key)
		}
	}
}
