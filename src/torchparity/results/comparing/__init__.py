"""What has changed between two runs: statuses, reference outputs and speed."""
