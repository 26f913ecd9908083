"""The evidence about a run (recordings, logs and snapshots) as typed data, with its readers and writers."""
