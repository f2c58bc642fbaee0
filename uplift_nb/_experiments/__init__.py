"""Times arms against each other on a borrowed model. Adapters supply all that is a framework's."""
