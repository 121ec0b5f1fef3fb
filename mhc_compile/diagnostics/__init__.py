"""What a conversion did and whether it helps: the report, the monitor, comparisons, measurements and plots."""
