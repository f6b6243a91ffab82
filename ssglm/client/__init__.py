"""The analyst's side of a job: planning, submission and the daemons' connections."""
