"""What is trained: a task's phases, losses and metrics. No rank, precision or checkpoint belongs here."""
