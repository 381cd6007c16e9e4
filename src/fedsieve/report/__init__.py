"""Pages and tables, made from the files that a run or a suite leaves."""
