"""A member's stored records: model shards, results, the audit log and the job history."""
