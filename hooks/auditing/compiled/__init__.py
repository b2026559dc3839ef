"""Audits compiled regions: judges each call as a whole, and searches a wrong one for the lines at fault."""
