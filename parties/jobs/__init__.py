"""One member's part in a job: authorisation, ID matching, encoding and the model's task."""
