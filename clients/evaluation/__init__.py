"""Batch evaluation: reads rows, sends them, and stores results so that a run can resume."""
