"""Acts: reads pipeline files, loads modules and carries out the scheduler's commands."""
