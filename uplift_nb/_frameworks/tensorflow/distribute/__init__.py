"""Times fetches and collectives under `tf.distribute`."""
