# R's side of `python -m benchmarks.graphical_lasso`. Arrays travel as raw doubles.
# Usage: Rscript graphical_lasso.R solve|method INPUT OUTPUT ROWS COLUMNS PENALTY THRESHOLD REPEATS
suppressPackageStartupMessages({
  library(glasso)
  library(igraph)
})
arguments <- commandArgs(trailingOnly = TRUE)
shape <- as.integer(arguments[4:5])
penalty <- as.numeric(arguments[6])
threshold <- as.numeric(arguments[7])
values <- readBin(arguments[2], "double", file.size(arguments[2]) / 8)
inputs <- asplit(array(values, c(shape, length(values) / prod(shape))), 3)

precision <- function(correlations) glasso(correlations, penalty, thr = threshold)$wi

# As in fcbench, random graphs are drawn once for each number of links.
random_means <- function(size, n_links, known) {
  key <- as.character(n_links)
  if (is.null(known[[key]])) {
    known[[key]] <- rowMeans(replicate(20, {
      graph <- sample_gnm(size, n_links)
      c(transitivity(graph), mean_distance(graph))
    }))
  }
  known[[key]]
}

indices <- function(edge_series, known) {
  weights <- cor(edge_series)
  size <- nrow(weights)
  links <- precision(weights) != 0
  links <- links | t(links)
  diag(links) <- FALSE
  shares <- abs(weights) * links / rowSums(abs(weights) * links)
  entropies <- -rowSums(shares * log2(shares), na.rm = TRUE)
  times <- sapply(1:(size - 1), function(w) match(FALSE, links[w, (w + 1):size]) - 1)
  graph <- graph_from_adjacency_matrix(links, mode = "undirected")
  clustering <- transitivity(graph)
  path_length <- mean_distance(graph)
  random <- random_means(size, ecount(graph), known)
  c(
    1 / (mean(entropies) - min(entropies)), mean(times, na.rm = TRUE), path_length,
    max(degree(graph)), edge_density(graph), clustering, edge_connectivity(graph),
    (clustering / random[1]) / (path_length / random[2])
  )
}

set.seed(0)
seconds <- Inf
for (attempt in seq_len(as.integer(arguments[8]))) {
  known <- new.env()
  work <- if (arguments[1] == "solve") precision else function(x) indices(x, known)
  seconds <- min(seconds, system.time(results <- lapply(inputs, work))[["elapsed"]])
}
writeBin(c(seconds, unlist(results)), arguments[3])
