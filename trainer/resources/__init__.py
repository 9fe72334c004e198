"""What a job finds outside itself: the hub, a model's config, caches and run folders."""
