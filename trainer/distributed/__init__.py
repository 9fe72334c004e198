"""The ranks of a job: their devices, and how they meet, agree and stop."""
