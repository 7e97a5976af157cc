"""The published protocols for scoring an embedding network, and its export."""
