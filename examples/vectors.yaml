# Which word vectors, and which remedy for unknown words, do best on your labels? One small BiLSTM reads each.
# Change the paths and the column names. `clozeline report` puts the scores in one table.
name: vectors
store: runs

stages:
  labelled: {uses: dataset, train: data/labelled.csv, text: text, label: label, split: {validation: 0.1, test: 0.1}}
  corpus: {uses: ingest, sources: [{path: data/corpus}], exclude: [labelled]}
  words: {uses: vocab, corpus: corpus, kind: word, min_count: 5}

  skipgram: {uses: embed, method: skipgram, <<: &embedding {corpus: corpus, vocab: words, width: 100}}
  cbow: {uses: embed, method: cbow, <<: *embedding}
  glove: {uses: embed, method: glove, <<: *embedding}
  fasttext: {uses: embed, method: fasttext, <<: *embedding}

  # A larger set to look unknown words up in. A public one is better: {uses: load, source: ./glove.6B.100d.txt}
  all-words: {uses: vocab, corpus: corpus, kind: word, min_count: 1}
  larger: {uses: embed, corpus: corpus, vocab: all-words, method: skipgram}

  on-skipgram: {uses: finetune, model: skipgram, oov: unk, <<: &tuning {dataset: labelled, dropout: 0.3, seeds: 3}}
  on-cbow: {uses: finetune, model: cbow, oov: unk, <<: *tuning}
  on-glove: {uses: finetune, model: glove, oov: unk, <<: *tuning}
  with-random: {uses: finetune, model: skipgram, oov: random, <<: *tuning}
  with-larger: {uses: finetune, model: skipgram, oov: pretrained, oov_vectors: larger, <<: *tuning}
  on-fasttext: {uses: finetune, model: fasttext, oov: characters, <<: *tuning}

  skipgram-score: {uses: evaluate, model: on-skipgram, dataset: labelled}
  cbow-score: {uses: evaluate, model: on-cbow, <<: &scoring {dataset: labelled, baseline: skipgram-score}}
  glove-score: {uses: evaluate, model: on-glove, <<: *scoring}
  random-score: {uses: evaluate, model: with-random, <<: *scoring}
  larger-score: {uses: evaluate, model: with-larger, <<: *scoring}
  fasttext-score: {uses: evaluate, model: on-fasttext, <<: *scoring}
