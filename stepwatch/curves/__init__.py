"""Rules on a series of values, which the guards and the verdicts on a log share. No torch."""
