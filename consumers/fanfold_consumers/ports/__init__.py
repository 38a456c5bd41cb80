"""What a step needs from outside its process. A worker has Postgres and Kafka behind these, and a test has memory."""
