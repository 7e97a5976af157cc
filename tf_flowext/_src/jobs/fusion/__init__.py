"""Runs a margin-softmax head that a program spells out in ops on the fused kernel."""
