"""The margin-softmax head: one engine and one config, which know neither Keras nor jobs."""
