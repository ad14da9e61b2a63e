"""Time an array's own values on this machine, to calibrate the cost model or to check a plan."""
