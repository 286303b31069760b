"""`train.profile`: a trace of one step, and a table of where its time goes."""
