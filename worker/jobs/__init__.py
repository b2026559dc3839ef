"""The job kinds, one module each. See `opscope.worker.jobs.base`."""
