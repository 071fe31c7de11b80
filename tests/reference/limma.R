# Writes limma.csv: simulated paired counts, and what edgeR 3.40 and limma 3.54 make of them.
library(edgeR)
set.seed(1)
genes <- 300
donor <- factor(rep(1:4, 2))
treated <- rep(0:1, each = 4)
mean <- outer(exp(rnorm(genes, 5, 1.5)) + 5, runif(8, 0.5, 2)) * exp(outer(rnorm(genes) * (runif(genes) < 0.2), treated))
counts <- matrix(rnbinom(length(mean), mu = mean, size = 3 * rchisq(genes, 6)), genes)
logs <- cpm(calcNormFactors(DGEList(counts)), log = TRUE, prior.count = 2)
fit <- eBayes(lmFit(logs, model.matrix(~ donor + treated)), trend = TRUE)
top <- topTable(fit, "treated", Inf, sort.by = "none")[c("logFC", "t", "P.Value")]
table <- data.frame(count = counts, signif(cbind(log1 = logs[, 1], top, s2.prior = fit$s2.prior, df.prior = fit$df.prior), 8))
write.csv(table, "limma.csv", row.names = FALSE, quote = FALSE)
