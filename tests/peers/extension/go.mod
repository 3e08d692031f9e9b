module coracle.test/extension

go 1.23
