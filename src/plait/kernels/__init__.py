"""Fast paths. Each gives the numbers of the stock code that it stands in for."""
