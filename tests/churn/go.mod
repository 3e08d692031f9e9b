module coracle.test/churn

go 1.24
