"""Packed sequences in recurrent layers: gated delta rule, Mamba and short convolutions."""
