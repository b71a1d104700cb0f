# Public corpora and datasets, each read as it is published. docs/data.md gives their credits and the counts.
name: public-data

stages:
  enwiki: {uses: ingest, sources: data/enwiki/*/wiki_*, strip_markup: true}
  polarity-corpus: {uses: ingest, sources: data/polarity_v2/movie_reviews.zip, exclude: []}
  wikitext2: {uses: ingest, sources: [{path: data/wikitext2/*.txt.gz, documents: line}]}
  ptb: {uses: ingest, sources: [{path: data/ptb/ptb.*.txt.gz, documents: line}]}
  zhwiki: {uses: ingest, sources: data/zhwiki/*/wiki_*, strip_markup: true}

  polarity: {uses: dataset, train: data/polarity_v2/movie_reviews.zip, format: folders}
  zh-shopping: {uses: dataset, train: data/zh_shopping/online_shopping_10_cats.csv.gz, text: review}
  chnsenticorp: {uses: dataset, train: data/chnsenticorp/ChnSentiCorp_htl_all.csv.gz, text: review}
  waimai: {uses: dataset, train: data/waimai/waimai_10k.csv.gz, text: review}
  thucnews:
    uses: dataset
    validation: data/thucnews/dev.txt.gz
    test: data/thucnews/test.txt.gz
    columns: [text, label]
  sst2:
    uses: dataset
    train: data/sst2/train.tsv.gz
    validation: data/sst2/dev.tsv
    test: {path: data/sst2/dev_glue_layout.tsv, text: sentence} # the rows of dev.tsv again, in GLUE's layout
    text: text_a
  trec:
    uses: dataset
    train: data/trec/train.txt.gz
    test: data/trec/test.txt
    columns: [label, text]
    delimiter: " "
    encoding: latin-1
  cola:
    uses: dataset
    train: data/cola/in_domain_train.tsv.gz
    validation: data/cola/in_domain_dev.tsv
    test: data/cola/out_of_domain_dev.tsv
    columns: [source, label, mark, text]
  mrpc:
    uses: dataset
    train: data/mrpc/msr_paraphrase_train.txt.gz
    test: data/mrpc/msr_paraphrase_test.txt.gz
    text: ["#1 String", "#2 String"]
    label: Quality

  stsb:
    uses: dataset
    task: regression
    train: data/stsb/stsb-en-train.csv.gz
    validation: data/stsb/stsb-en-dev.csv.gz
    test: data/stsb/stsb-en-test.csv
    columns: [first, second, label]
    text: [first, second]

  conll2003:
    uses: dataset
    task: tagging
    train: data/conll2003/eng.train.gz
    validation: data/conll2003/eng.testa.gz
    test: data/conll2003/eng.testb.gz
  wnut17:
    uses: dataset
    task: tagging
    train: data/wnut17/wnut17train.conll.gz
    validation: data/wnut17/emerging.dev.conll
    test: data/wnut17/emerging.test.annotated
  ud-en-partut:
    uses: dataset
    task: tagging
    train: data/ud_en_partut/en_partut-ud-train.conllu.gz
    validation: data/ud_en_partut/en_partut-ud-dev.conllu
    test: data/ud_en_partut/en_partut-ud-test.conllu

  xquad-en: {uses: dataset, task: qa, test: data/xquad/xquad.en.json.gz}
  xquad-zh: {uses: dataset, task: qa, test: data/xquad/xquad.zh.json.gz}
  squad1: {uses: dataset, task: qa, test: data/squad1_dev_subset/dev_orig.json.gz}
  squad2: {uses: dataset, task: qa, test: data/squad2_half_dev/dev-v2.0.json.gz}

  wordsim-353: {uses: dataset, task: similarity, test: data/wordsim/EN-WS-353-ALL.txt}
  simlex-999: {uses: dataset, task: similarity, test: data/wordsim/EN-SIMLEX-999.txt}
  rare-words: {uses: dataset, task: similarity, test: data/wordsim/EN-RW-STANFORD.txt}
  men: {uses: dataset, task: similarity, test: data/wordsim/EN-MEN-TR-3k.txt}
  analogies: {uses: dataset, task: analogy, test: data/analogies/questions-words.txt.gz}
