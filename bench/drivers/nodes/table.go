package main

import (
	"fmt"
	"math"
)

// A table gets one column from each size of the cluster.
type table struct {
	title  string
	names  []string
	values map[string][]float64
}

func newTable(title string) *table { return &table{title: title, values: map[string][]float64{}} }

func (t *table) add(name string, value float64) {
	if t.values[name] == nil {
		t.names = append(t.names, name)
	}
	t.values[name] = append(t.values[name], value)
}

func (t *table) print(heads []string) {
	fmt.Printf("\n%-58s", t.title)
	for _, head := range heads {
		fmt.Printf(" %11s", head)
	}
	for _, name := range t.names {
		fmt.Printf("\n  %-56s", name)
		for _, value := range t.values[name] {
			decimals := 2
			if math.Abs(value) >= 100 || value == math.Trunc(value) {
				decimals = 0
			}
			fmt.Printf(" %11.*f", decimals, value)
		}
	}
	fmt.Println()
}
