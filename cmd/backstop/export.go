package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/backstop/backstop/deadletter"
)

func (a *app) exportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export QUEUE",
		Short: "Copy parked messages to JSON Lines, and leave them parked",
		Example: `  backstop dlq export orders.failed --output failed.jsonl
  backstop dlq export orders.failed | jq '.body | fromjson | .amount_cents'`,
	}
	output := cmd.Flags().StringP("output", "o", "-", "the new `file` to write, or - for standard output")
	return a.onQueue(cmd, 0, func(ctx context.Context, s selection) error {
		if *output == "-" {
			return a.listJSON(ctx, s)
		}
		file, err := createArchive(*output, s.queue.Name, "export")
		if err != nil {
			return err
		}
		q, done := a.withProgress(s.queue, "Exporting")
		report, err := q.Export(ctx, s.filter, file)
		done()
		a.summarise(report, err)
		if err == nil && report.Done == 0 {
			return file.Close() // Scripts expect the file, even if it is empty.
		}
		return errors.Join(err, a.keep(file, "The export is"))
	})
}

func (a *app) importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import QUEUE [FILE]",
		Short: "Park the messages of an export in a queue",
		Long: `Park the messages of an export in a dead-letter queue, with their failures on
them, ready for replay. With no FILE, or with -, it reads standard input. It checks
the whole export first. Importing twice parks the messages twice.`,
		Example: "  backstop dlq import orders.failed test-orders.jsonl",
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return a.completeQueue(cmd, args, typed)
		},
	}
	dryRun := cmd.Flags().Bool("dry-run", false, "check the export, and change nothing")
	a.onQueue(cmd, 1, func(ctx context.Context, s selection) error {
		export, closeExport, err := a.openExport(s.args)
		if err != nil {
			return err
		}
		defer closeExport()
		if *dryRun {
			return a.previewImport(s, export)
		}
		q, done := a.withProgress(s.queue, "Importing")
		report, err := q.Import(ctx, s.filter, export)
		done()
		if err == nil || report.Read > 0 {
			a.result("Imported %d of the export's %s to %s.", report.Done, countMessages(report.Total), q.Name)
		}
		return err
	})
	// An import reads no queue.
	cmd.Flag("force").Hidden, cmd.Flag("shared").Hidden = true, true
	return cmd
}

func (a *app) previewImport(s selection, export io.Reader) error {
	total, matched := 0, 0
	err := deadletter.ReadExport(export, func(m deadletter.Message) error {
		if total++; s.filter.Match(m) && (s.filter.Limit == 0 || matched < s.filter.Limit) {
			matched++
		}
		return nil
	})
	if err == nil {
		a.result("Would import %d of the export's %s to %s.", matched, countMessages(total), s.queue.Name)
	}
	return err
}

// openExport copies a pipe to a temporary file, since an import reads twice.
func (a *app) openExport(args []string) (export io.ReadSeeker, done func(), err error) {
	source := a.in
	if len(args) > 0 && args[0] != "-" {
		file, err := os.Open(args[0])
		if err != nil {
			return nil, nil, err
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return file, func() { file.Close() }, nil
		}
		defer file.Close()
		source = file
	} else if a.terminal.in {
		return nil, nil, usageError("name the file to import, or pipe it in")
	}
	spool, err := os.CreateTemp("", "backstop-import-*.jsonl")
	if err != nil {
		return nil, nil, err
	}
	done = func() {
		spool.Close()
		os.Remove(spool.Name())
	}
	size, err := io.Copy(spool, source)
	if err != nil {
		done()
		return nil, nil, fmt.Errorf("reading the export: %w", err)
	}
	return io.NewSectionReader(spool, 0, size), done, nil
}
