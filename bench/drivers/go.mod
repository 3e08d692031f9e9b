module coracle/bench/drivers

go 1.24
