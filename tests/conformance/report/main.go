// Sums up ginkgo's report of one group: what passed, what failed, and what was not run and why.
//
//	report NAME FOCUS NOT-RUN REPORT.json
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"strings"
)

type spec struct {
	ContainerHierarchyTexts []string
	LeafNodeType            string
	LeafNodeText            string
	State                   string
	Failure                 struct{ Message string }
}

type exclusion struct {
	cases  *regexp.Regexp
	reason string
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func readExclusions(path string) (all []exclusion) {
	for line := range strings.Lines(string(must(os.ReadFile(path)))) {
		if cases, reason, found := strings.Cut(strings.TrimSpace(line), "\t"); found {
			all = append(all, exclusion{must(regexp.Compile(cases)), reason})
		}
	}
	return all
}

// Empty if nothing accounts for it, as when the run was cut short.
func whyNotRun(s spec, name string, exclusions []exclusion) string {
	for _, e := range exclusions {
		if e.cases.MatchString(name) {
			return e.reason
		}
	}
	if s.Failure.Message != "" {
		return "the suite says: " + firstLine(s.Failure.Message)
	}
	return ""
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return line[:min(len(line), 200)]
}

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: report NAME FOCUS NOT-RUN REPORT.json")
	}
	focus, exclusions := must(regexp.Compile(os.Args[2])), readExclusions(os.Args[3])
	var suites []struct{ SpecReports []spec }
	if err := json.Unmarshal(must(os.ReadFile(os.Args[4])), &suites); err != nil || len(suites) != 1 {
		log.Fatalf("%s is not the report of one suite: %v", os.Args[4], err)
	}
	var passed int
	var failed, notRun []string
	for _, s := range suites[0].SpecReports {
		name := strings.Join(append(s.ContainerHierarchyTexts, s.LeafNodeText), " ")
		isCase, reason := s.LeafNodeType == "It", whyNotRun(s, name, exclusions)
		switch {
		case isCase && !focus.MatchString(name), !isCase && s.State == "passed":
		case s.State == "passed":
			passed++
		case s.State == "skipped" && reason != "":
			notRun = append(notRun, fmt.Sprintf("  not run, %s: %s", reason, name))
		default:
			failed = append(failed, fmt.Sprintf("  %s: %s %s: %s", s.State, s.LeafNodeType, name, firstLine(s.Failure.Message)))
		}
	}
	fmt.Printf("%s: %d passed, %d failed, %d not run\n", os.Args[1], passed, len(failed), len(notRun))
	slices.Sort(notRun)
	for _, line := range slices.Concat(failed, notRun) {
		fmt.Println(line)
	}
	if len(failed) > 0 || passed == 0 {
		os.Exit(1)
	}
}
