module coracle.test/drivers

go 1.24
