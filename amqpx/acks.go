package amqpx

import "slices"

// ledger knows which of a channel's deliveries are unfinished, and so how far a
// cumulative ack may reach. Tags count up from 1 across all of the channel's
// streams. Its size follows the unfinished deliveries, however old they are.
type ledger struct {
	top     uint64   // the highest finished tag
	open    []uint64 // the unfinished tags below top, in order
	acks    []uint64 // finished, and not yet told to the broker
	rejects []settlement
}

// settlement is one frame for the broker.
type settlement struct {
	tag                       uint64
	multiple, reject, requeue bool
}

// finish ignores a tag that is finished already, which would close the channel.
func (l *ledger) finish(s settlement) {
	if s.tag > l.top {
		for l.top++; l.top < s.tag; l.top++ {
			l.open = append(l.open, l.top)
		}
	} else if i, found := slices.BinarySearch(l.open, s.tag); found {
		l.open = slices.Delete(l.open, i, i+1)
	} else {
		return
	}
	if s.reject {
		l.rejects = append(l.rejects, s)
	} else {
		l.acks = append(l.acks, s.tag)
	}
}

// take appends the frames to send now, given the highest tag delivered so far.
//
// An ack behind an unfinished delivery needs a frame of its own. On a busy channel
// the gap soon closes, so while such stragglers are few beside the unfinished
// deliveries they are kept back, unless flush is set. It reports whether any were.
func (l *ledger) take(frames []settlement, delivered uint64, flush bool) (_ []settlement, kept bool) {
	// Rejects go first, or a cumulative ack would cover them.
	frames = append(frames, l.rejects...)
	l.rejects = l.rejects[:0]

	var reach uint64
	l.acks = slices.DeleteFunc(l.acks, func(tag uint64) bool {
		unbroken := len(l.open) == 0 || tag < l.open[0]
		if unbroken {
			reach = max(reach, tag)
		}
		return unbroken
	})
	if reach > 0 {
		frames = append(frames, settlement{tag: reach, multiple: true})
	}
	if unfinished := len(l.open) + int(delivered-l.top); !flush && len(l.acks) < unfinished/2 {
		return frames, len(l.acks) > 0
	}
	for _, tag := range l.acks {
		frames = append(frames, settlement{tag: tag})
	}
	l.acks = l.acks[:0]
	return frames, false
}
