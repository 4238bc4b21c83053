# Shows what a pull request does to the metrics and parameters. It trains nothing.
name: Review

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: review-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  metrics:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      # This checks out the merge, whose first parent is the base branch.
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install DVC
        run: pip install dvc==3.67.1 pyyaml
      - name: Compare with the base branch
        run: |
          python .github/review.py HEAD^1 > "$RUNNER_TEMP/review.md"
          cat "$RUNNER_TEMP/review.md" >> "$GITHUB_STEP_SUMMARY"
      - name: Post the comparison
        # A fork's token cannot comment; its comparison is in the run's summary.
        if: github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          MARK: <!-- calitune review -->
        # Every workflow comments under one name, so ours is known by its first line.
        run: |
          body="$RUNNER_TEMP/comment.md"
          { echo "$MARK"; cat "$RUNNER_TEMP/review.md"; } > "$body"
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id'
          ids=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours")
          if [ -n "$ids" ]; then
            gh api --silent --method PATCH "$issues/comments/${ids%%[!0-9]*}" --field "body=@$body"
          else
            gh api --silent --method POST "$issues/$NUMBER/comments" --field "body=@$body"
          fi
