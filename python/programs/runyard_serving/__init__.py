"""What replicas, instances and the services of jobs share."""
