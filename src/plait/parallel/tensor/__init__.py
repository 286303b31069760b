"""Megatron-style tensor parallel on plain local shards: each rank runs the model's own code on fewer heads.

`infer` guesses a model's TP regions, `sharder` shards tensors and records that in the table, `apply` carries out a plan
with it, and `layers` and `sequence` have what runs in a step. `mixers` has what recurrent layers need besides.
"""
