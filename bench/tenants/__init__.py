"""Several tenants on one fleet: isolation, weighted shares and bills."""
