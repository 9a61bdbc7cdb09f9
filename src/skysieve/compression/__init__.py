"""From a field to a few summaries: fixed statistics and networks."""
