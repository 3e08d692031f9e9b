package main

import (
	"context"
	"fmt"
	"time"
)

// patience tells a stuck cluster from a loaded machine. It is no promise of speed.
const patience = 5 * time.Minute

func sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
	return context.Cause(ctx)
}

// every repeats step until it fails or ctx ends.
func every(ctx context.Context, pace time.Duration, step func(context.Context) error) error {
	for {
		began := time.Now()
		if err := step(ctx); err != nil {
			return err
		}
		if err := sleep(ctx, pace-time.Since(began)); err != nil {
			return err
		}
	}
}

// await repeats try until it succeeds.
func await(ctx context.Context, what string, try func() error) error {
	deadline := time.Now().Add(patience)
	for {
		err := try()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s: %w", patience, what, err)
		}
		if err := sleep(ctx, time.Second); err != nil {
			return err
		}
	}
}
