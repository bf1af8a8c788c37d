"""From a score to a decision: calibration, reasons and incidents."""
