"""What providers' requests and responses mean. These modules only read: they send and store nothing."""
