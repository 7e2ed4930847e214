"""The types that the packages exchange: requests, results, findings, rules and facts."""
