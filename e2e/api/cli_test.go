package api

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/backstop/backstop/e2e/internal/repo"
)

const commandsFile = "testdata/cli.txt"

func TestCommandLineMatchesTheBaseline(t *testing.T) {
	program := filepath.Join(t.TempDir(), "backstop")
	repo.Run(t, repo.Root(t), nil, "go", "build", "-buildvcs=false", "-o", program, "./cmd/backstop")
	now := describe(t, program)
	slices.Sort(now)
	now = slices.Compact(now)
	if *record {
		repo.Write(t, commandsFile, []byte(strings.Join(now, "\n")+"\n"))
	}
	file, err := os.ReadFile(commandsFile)
	must(t, err)
	recorded := strings.Split(strings.TrimSpace(string(file)), "\n")
	for _, line := range recorded {
		if !slices.Contains(now, line) {
			t.Errorf("%s: removed: this %s", line, broken)
		}
	}
	for _, line := range now {
		if !slices.Contains(recorded, line) {
			t.Errorf("%s: added: this %s", line, unrecorded)
		}
	}
}

var (
	commandLine = regexp.MustCompile(`(?m)^  (\S+)`)
	flagLine    = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[\w-]+)( \S+)?  `)
	variable    = regexp.MustCompile(`\bBACKSTOP_[A-Z_]+`)
)

// describe returns a line for each command, flag and variable in the help of a
// command and of those below it.
func describe(t *testing.T, program string, command ...string) []string {
	help := repo.Run(t, "", nil, program, append(slices.Clone(command), "--help")...)
	section := func(title string) string {
		_, text, _ := strings.Cut(help, "\n"+title+":\n")
		text, _, _ = strings.Cut(text, "\n\n")
		return text
	}
	name := strings.Join(append([]string{"backstop"}, command...), " ")
	lines := append(variable.FindAllString(help, -1), name)
	for _, m := range flagLine.FindAllStringSubmatch(section("Flags")+"\n"+section("Global Flags"), -1) {
		value := ""
		if m[3] != "" {
			value = " VALUE"
		}
		for _, spelling := range m[1:3] {
			if spelling != "" && m[2] != "--help" {
				lines = append(lines, name+" "+spelling+value)
			}
		}
	}
	for _, m := range commandLine.FindAllStringSubmatch(section("Available Commands"), -1) {
		if m[1] == "help" || m[1] == "completion" { // Their insides are cobra's.
			lines = append(lines, name+" "+m[1])
			continue
		}
		lines = append(lines, describe(t, program, append(slices.Clone(command), m[1])...)...)
	}
	return lines
}
