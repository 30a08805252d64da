"""What a run reports: its metrics, how busy its nodes are, and profiles."""
