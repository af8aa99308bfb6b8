"""`emberstore plan`: what each capacity would give on a trace of ids."""
