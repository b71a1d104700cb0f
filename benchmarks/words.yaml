# Word vectors, the remedies for unknown words, and what ELMo adds. docs/data.md says what data/ holds.
name: words
store: runs

stages:
  enwiki: {uses: ingest, sources: data/enwiki/*/wiki_*, strip_markup: true, split: {validation: 0.005}}
  words: {uses: vocab, corpus: enwiki, kind: word}

  glove: {uses: embed, corpus: enwiki, vocab: words, method: glove}
  wordsim: {uses: dataset, task: similarity, test: data/wordsim/EN-WS-353-ALL.txt}
  glove-score: {uses: evaluate, model: glove, dataset: wordsim}

  # One set of vectors serves all four remedies, so that nothing else differs.
  common-words: {uses: vocab, corpus: enwiki, kind: word, size: 20000}
  fasttext: {uses: embed, corpus: enwiki, vocab: common-words, method: fasttext, epochs: 3}
  larger: {uses: embed, corpus: enwiki, vocab: words}

  rare: {uses: dataset, task: similarity, test: data/wordsim/EN-RW-STANFORD.txt}
  rare-unk: {uses: evaluate, oov: unk, <<: &rare {model: fasttext, dataset: rare}}
  rare-random: {uses: evaluate, oov: random, <<: *rare}
  rare-pretrained: {uses: evaluate, oov: pretrained, oov_vectors: larger, <<: *rare}
  rare-characters: {uses: evaluate, oov: characters, <<: *rare}

  wnut: {uses: dataset, task: tagging, train: data/wnut17/wnut17train.conll.gz, test: data/wnut17/emerging.test.annotated}
  with-unk:
    uses: finetune
    oov: unk
    <<: &tuning {model: fasttext, dataset: wnut, seeds: 3, width: 128, dropout: 0.3, resources: {cpus: 1}}
  with-random: {uses: finetune, oov: random, <<: *tuning}
  with-pretrained: {uses: finetune, oov: pretrained, oov_vectors: larger, <<: *tuning}
  with-characters: {uses: finetune, oov: characters, <<: *tuning}
  wnut-unk: {uses: evaluate, model: with-unk, dataset: wnut, corpora: [], resources: {cpus: 1}}
  wnut-random:
    uses: evaluate
    model: with-random
    <<: &scoring {dataset: wnut, baseline: wnut-unk, corpora: [], resources: {cpus: 1}}
  wnut-pretrained: {uses: evaluate, model: with-pretrained, <<: *scoring}
  wnut-characters: {uses: evaluate, model: with-characters, <<: *scoring}

  cased-words: {uses: vocab, corpus: enwiki, kind: word, lowercase: false}
  cased: {uses: embed, corpus: enwiki, vocab: cased-words}
  both-ways: {uses: shard, corpus: enwiki, vocab: cased-words, objective: causal, direction: both, length: 32}
  elmo: {uses: pretrain, shards: both-ways, family: elmo, steps: 2000, resources: {cpus: 1}}

  conll:
    uses: dataset
    task: tagging
    train: data/conll2003/eng.train.gz
    validation: data/conll2003/eng.testa.gz
    test: data/conll2003/eng.testb.gz
  plain-tagger:
    uses: finetune
    model: cased
    <<: &tagging {dataset: conll, epochs: 4, dropout: 0.2, validation_rows: 1000, resources: {cpus: 1}}
  elmo-tagger: {uses: finetune, model: elmo, vectors: cased, <<: *tagging}
  elmo-score: {uses: evaluate, model: elmo-tagger, baseline: plain-tagger, dataset: conll, resources: {cpus: 1}}
