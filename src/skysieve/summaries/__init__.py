"""From fields to summaries: preprocessing, fixed statistics, linear compression and VMIM."""
