"""Takes a tf.data pipeline apart, changes it and puts it together again."""
