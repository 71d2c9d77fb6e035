name: prices
version: 1
type: uri_file
path: table/prices.csv
description: Prices by size
tags: {unit: euro}
