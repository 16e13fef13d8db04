// Bench runs Backstop and its peers in turns on private servers, and prints
// medians, spreads and ratios as Markdown. docs/performance.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

type options struct {
	workloads []workload
	rounds    int
	size      float64
	prefetch  int
	profiles  string
	docs      string
}

func main() {
	log.SetFlags(0)
	if runAsTrial() {
		return
	}
	o, err := parseOptions(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		err = run(o)
	}
	if err != nil {
		log.Fatalln("bench:", err)
	}
}

func run(o options) (err error) {
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer cancel()
	log.Print("starting private servers")
	s, stop, err := startServers(ctx)
	defer func() { err = errors.Join(err, stop()) }()
	if err != nil {
		return err
	}
	setting, err := s.describe(ctx, o)
	if err != nil {
		return err
	}
	// What was measured before a failure is still worth printing.
	results, err := compare(ctx, s, o, log.Default())
	text := setting + "\n\n" + report(results)
	fmt.Print(text)
	if err != nil || o.docs == "" {
		return err
	}
	return writeDocs(o.docs, text, chart(results))
}

func parseOptions(args []string, usage io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	names := flags.String("workloads", "", "run only these `names`, separated by commas")
	contenders := flags.String("contenders", "", "run only these `names`, such as backstop,bare")
	flags.IntVar(&o.rounds, "rounds", 3, "runs of each contender")
	flags.Float64Var(&o.size, "size", 1, "`factor` on the number of messages in a run")
	flags.IntVar(&o.prefetch, "prefetch", 0, "prefetch for bare and tuned Watermill, over all subscriptions, in place of each workload's")
	flags.StringVar(&o.profiles, "profile", "", "write a CPU profile of each of Backstop's runs into this `directory`")
	flags.StringVar(&o.docs, "docs", "", "write the results into performance.md and img/performance.svg in this `directory`")
	flags.Usage = func() {
		fmt.Fprintln(usage, "usage: scripts/bench [flag ...]")
		flags.PrintDefaults()
		fmt.Fprintln(usage, "workloads:")
		for _, w := range workloads() {
			fmt.Fprintf(usage, "  %-13s %s (%s)\n", w.name, w.title, strings.Join(w.contenderNames(), ", "))
		}
	}
	switch err := flags.Parse(args); {
	case err != nil:
		return o, err
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q: choose workloads with -workloads", flags.Arg(0))
	case o.rounds < 1:
		return o, errors.New("-rounds must be at least 1")
	case !(o.size > 0 && o.size <= 100):
		return o, errors.New("-size must be above 0 and at most 100")
	case o.prefetch < 0 || o.prefetch > 65535:
		return o, errors.New("-prefetch must be from 0 to 65535")
	case o.docs != "" && *names+*contenders+o.profiles != "":
		return o, errors.New("-docs needs a whole, undisturbed run: leave out -workloads, -contenders and -profile")
	}
	if o.docs != "" {
		if _, _, err := readPage(o.docs); err != nil {
			return o, err
		}
	}
	o.workloads, err = choose(split(*names), split(*contenders))
	return o, err
}

func split(list string) []string { return strings.Fields(strings.ReplaceAll(list, ",", " ")) }
